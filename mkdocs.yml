# `make docs` builds the site into build/site. Any broken link or anchor fails the build.
site_name: tensorkeep
site_dir: build/site
strict: true
hooks: [tools/site_links.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: readthedocs
  highlightjs: false
extra_css: [site.css]

markdown_extensions:
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true
  - toc:
      permalink: true
      # Headings get the same anchors as on GitHub.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Overview: index.md
  - Getting started: repository/README.md
  - Guides:
      - guides/hugging-face.md
      - guides/lightning.md
      - guides/own-loop.md
      - guides/many-gpus.md
      - guides/spot-instances.md
      - guides/comparing-runs.md
      - guides/registry.md
      - guides/moving-over.md
      - guides/troubleshooting.md
  - Reference:
      - reference/glossary.md
      - Python API: reference/api.md
      - Command line: reference/cli.md
      - reference/output.md
      - Training:
          - reference/resuming.md
          - reference/launching.md
          - reference/trainers.md
          - reference/lightning.md
          - reference/ranks.md
          - reference/gpu.md
          - reference/drill.md
          - reference/keeping.md
      - Storage:
          - reference/store.md
          - reference/values.md
          - reference/remote.md
          - reference/cloud-access.md
          - reference/mirrors.md
          - reference/files.md
          - reference/file-formats.md
      - Results:
          - reference/curves.md
          - reference/ui.md
          - reference/models.md
          - reference/serving.md
          - reference/tracking.md
          - reference/hooks.md
      - reference/performance.md
  - Internals:
      - architecture.md
      - internals/how-it-works.md
      - internals/format.md
      - internals/reliability.md
      - repository/CONTRIBUTING.md
