from mllama_gguf.apps.cli import main

raise SystemExit(main())
