- id: legacy-migration
  name: legacy-migration check
  description: Find what breaks or silently changes on Paddle 3.
  entry: legacy-migration check --known-only
  language: python
  require_serial: true
- id: legacy-migration-fix
  name: legacy-migration fix
  description: Repair what is safe to repair for Paddle 3, and report the rest.
  entry: legacy-migration fix --known-only
  language: python
  require_serial: true
