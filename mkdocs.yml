site_name: special-token-guard
site_dir: build/site
theme:
  name: readthedocs
  highlightjs: false
hooks:
  - scripts/mkdocs_hooks.py
watch:
  - src

# Paths are relative to the repository root; see the hook.
nav:
  - Overview: README.md
  - Python:
      - docs/library.md
      - docs/chat.md
      - docs/quoting.md
      - docs/models.md
      - docs/transformers.md
      - docs/api.md
  - Files:
      - docs/cli.md
      - docs/datasets.md
      - docs/formats.md
      - docs/lint.md
      - docs/gate.md
  - Servers:
      - docs/audit.md
      - docs/proxy.md
      - docs/routes.md
      - docs/deployment.md
      - docs/recipes.md
  - Project:
      - docs/alternatives.md
      - docs/performance.md
      - docs/architecture.md
      - SECURITY.md
      - CONTRIBUTING.md
      - CHANGELOG.md

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - toc:
      # Generates the same anchors as GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            allow_inspection: false # reads the source, so no framework has to be installed
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
