# The hooks run the tools that `make lint` installed in .venv, so both use the same versions.
exclude: ^tests/compat/releases/
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types_or: [python, pyi]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, pyi]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        types_or: [c++, cuda]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^src/.*\.pyi?$
        pass_filenames: false
      - id: lint-imports
        name: import layers
        entry: .venv/bin/lint-imports
        language: system
        files: ^(src/.*\.py|pyproject\.toml)$
        pass_filenames: false
