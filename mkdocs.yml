# The manual as a site. scripts/docs builds it.
site_name: vmplan
site_description: A VM placement scheduler and plan executor for asyncio
dev_addr: 127.0.0.1:8000
use_directory_urls: false  # The built pages also open straight from the disk.
watch: [scheduler]

theme:
  name: material
  font: false  # The site loads nothing from other hosts.
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - sane_lists  # The guarantees are numbered across headings.
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [scheduler]
          options:
            extensions: [scripts/plain_signatures.py]
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: true
            show_if_no_docstring: true
            inherited_members: true
            members_order: source
            group_by_category: false
            filters: ["!^_"]
            show_labels: false  # api.md turns them on where they tell which methods are async.
            separate_signature: true
            show_signature_annotations: true
            signature_crossrefs: true
            line_length: 88

nav:
  - Start:
      - Overview: index.md
      - tour.md
      - concepts.md
  - Embed it:
      - first-controller.md
      - embedding.md
      - drivers.md
      - vms.md
      - events.md
      - images.md
      - testing.md
      - example.md
  - Operate it:
      - first-service.md
      - service.md
      - top.md
      - everyday.md
      - maintenance.md
      - rebalancing.md
      - headroom.md
      - failover.md
      - fence-agents.md
      - production.md
      - metrics.md
  - Placement:
      - rules.md
      - expressions.md
      - hardware.md
      - tenants.md
      - simulation.md
  - Back ends:
      - libvirt.md
      - command-driver.md
      - opennebula.md
      - opennebula-controller.md
  - Reference:
      - api.md
      - guarantees.md
      - console.md
      - files.md
      - results.md
      - performance.md
  - Maintain it:
      - architecture.md
      - internals.md
      - faults.md
