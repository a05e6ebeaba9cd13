from paddle_ucx.cli import main

raise SystemExit(main())
