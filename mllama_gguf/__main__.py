from mllama_gguf.cli import main

raise SystemExit(main())
