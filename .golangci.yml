version: "2"

run:
  # The linter does not set the tag "race", so it also sees the !race files.
  build-tags: [containers]

linters:
  default: standard
  enable:
    - copyloopvar
    - durationcheck
    - errorlint
    - misspell
    - nolintlint
    - revive
    - unconvert
    - wastedassign
  settings:
    errorlint:
      # A cause is sometimes formatted with %v on purpose, to keep it out of errors.Is.
      errorf: false
    nolintlint:
      require-explanation: true
      require-specific: true
    revive:
      rules:
        - name: exported
        - name: error-naming
        - name: error-return
        - name: receiver-naming
        - name: var-naming
  exclusions:
    presets: [std-error-handling]

issues:
  max-issues-per-linter: 0
  max-same-issues: 0
