from legacy_migration.cli import main

raise SystemExit(main())
