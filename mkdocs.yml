site_name: packplan
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Home: index.md
  - tutorial.md
  - Guides:
      - guides/recipes.md
      - guides/sources.md
      - guides/rows.md
      - guides/tokens.md
      - guides/cleaning.md
      - guides/inspecting.md
      - guides/training.md
      - guides/models.md
      - guides/vision-language.md
      - guides/preferences.md
      - guides/megatron-bridge.md
      - guides/distributed.md
      - guides/changing-a-run.md
      - guides/large-builds.md
      - guides/own-datasets.md
  - Reference:
      - reference/recipe-keys.md
      - reference/command.md
      - reference/report-json.md
      - reference/plans.md
      - reference/batches.md
      - reference/other-interfaces.md
      - reference/token-store.md
      - reference/model-support.md
      - reference/speed.md
      - reference/glossary.md
      - reference/architecture.md
