# The site's settings, which Zensical reads in MkDocs' format. build.py copies them to build/manual.
site_name: simcal

# build.py adds a page that is not listed here to the guides, and fills in the examples and the Python API.
nav:
  - Home: index.md
  - Tutorials:
      - getting-started.md
      - comparison.md
      - Examples: []
  - Guides:
      - Bring your data:
          - quotes.md
          - portfolio-files.md
          - curves.md
          - ore.md
      - Run a book:
          - portfolio.md
          - currencies.md
          - wrong-way-risk.md
          - daily-batch.md
          - large-runs.md
          - report.md
      - Measure its risk:
          - greeks.md
          - simm.md
          - limits.md
          - capital.md
          - pre-deal.md
          - stresses.md
          - history.md
      - Extend simcal:
          - embedding.md
          - writing-a-model.md
          - contracts.md
          - calibrators.md
          - measures.md
  - Methods:
      - models.md
      - surface.md
      - scenarios.md
      - correlations.md
      - trades.md
      - methods.md
      - validation.md
      - performance.md
  - Reference:
      - glossary.md
      - scenario-file.md
      - tables.md
      - api.md
      - architecture.md
      - contributing.md
      - changelog.md
      - Python API: []

theme:
  name: material
  font: false  # Reading the site contacts no other server.
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight]

extra_css: [site.css]

markdown_extensions:
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [../..]
          options:
            docstring_style: null
            extensions: [../../docs/site/docstrings.py]
            filters: ["!^_"]
            line_length: 90
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            signature_crossrefs: true
