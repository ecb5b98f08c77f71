- id: special-token-guard
  name: special-token-guard
  description: Find chat-template control tokens in staged files.
  language: python  # 3.14 or newer
  # Every file is passed to stg: `types: [text]` would let one NUL byte exempt a file.
  entry: stg scan --skip-binaries
  args: ["--"]
  require_serial: true  # stg has its own workers
- id: special-token-guard-lint
  name: special-token-guard lint
  description: Check the token structure of staged training data.
  language: python  # 3.14 or newer
  entry: stg lint
  args: ["--"]
  # Most `.json` and `.csv` files are no training data; set `files` to add yours.
  files: (?i)\.(jsonl|ndjson|parquet|arrow)(\.(gz|zst|xz|bz2))?$
  require_serial: true  # stg has its own workers
