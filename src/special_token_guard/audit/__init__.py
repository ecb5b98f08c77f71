"""Try to forge a model's control tokens through each field of a chat request.

`scenarios` defines request templates with slots, and `attacks` generates values for the slots. A
`target` renders a request to a prompt and counts its control tokens. `trial` compares the counts
with those of a clean request. `stg audit` and the conformance suite both use these modules.

`local` audits a model's files. `remote` audits a server: `endpoints` tries each of `routes` with
`counting`, and `rendering` reads the prompts if the server exposes them.
"""
