name: mast-ci
description: Runs an AI agent's scenarios, classifies its failures by MAST mode, and blocks real regressions.
branding:
  icon: check-circle
  color: green

inputs:
  command:
    description: run, judge, gate, spec, merge, coverage, insights or publish.
    default: run
  path:
    description: What the command works on. Several paths or globs may be given. For run, mast.yml or its directory.
    default: ""
  name:
    description: Separates the comments, artifacts and baselines of several gates. The default is derived from path.
    default: ""
  policy:
    description: A policy file or a preset, in place of the one in mast.yml.
    default: ""
  baseline:
    description: auto fetches the default branch's stored results, none compares with nothing, and paths name results.
    default: auto
  against:
    description: The control's commit, run when a regression is suspected. auto is the pull request's base if mast.yml sets control; none or a ref is also accepted.
    default: auto
  model:
    description: The judge's model. Without one, here or in mast.yml, only rules judge.
    default: ""
  base-url:
    description: The URL of the judge's OpenAI-compatible server.
    default: ""
  api-key:
    description: The judge's key. Neither the agent nor setup gets it.
    default: ""
  runner:
    description: container builds the image and runs in it. host uses the job's own toolchain.
    default: container
  image:
    description: The container's base image, which provides the agent's Python. The default is python:3.15-slim.
    default: ""
  setup:
    description: A shell command that installs what the agent needs.
    default: ""
  env:
    description: Variables for setup and the agent, one per line, as NAME=value or as the NAME of one that the job has.
    default: ""
  args:
    description: Additional arguments for the command.
    default: ""
  comment:
    description: false posts no comment.
    default: "true"
  token:
    description: Fetches the baseline and the base, and posts the comment. Neither the agent nor setup gets it.
    default: ${{ github.token }}

outputs:
  verdict:
    description: pass, fail or undecided.
    value: ${{ steps.gate.outputs.verdict || steps.recover.outputs.verdict }}
  pass-rate:
    description: From 0 to 1. Empty when no run has a known outcome.
    value: ${{ steps.gate.outputs.pass-rate || steps.recover.outputs.pass-rate }}
  results:
    description: The results directory.
    value: ${{ steps.gate.outputs.results || steps.recover.outputs.results }}
  junit:
    description: The JUnit file.
    value: ${{ steps.gate.outputs.junit || steps.recover.outputs.junit }}
  report:
    description: The report page.
    value: ${{ steps.gate.outputs.report || steps.recover.outputs.report }}
  sarif:
    description: The SARIF file that spec writes.
    value: ${{ steps.gate.outputs.sarif || steps.recover.outputs.sarif }}
  artifact:
    description: The name of the artifact that holds the results directory.
    value: ${{ steps.gate.outputs.artifact || steps.recover.outputs.artifact }}

runs:
  using: composite
  steps:
    - name: Compute the installation's cache key
      id: locate
      shell: bash
      run: exec bash "$GITHUB_ACTION_PATH/action/start.sh" locate
      env:
        MAST_INPUT_RUNNER: ${{ inputs.runner }}
        MAST_INPUT_IMAGE: ${{ inputs.image }}

    - name: Restore the cached installation
      if: steps.locate.outputs.key != ''
      continue-on-error: true
      uses: actions/cache/restore@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ steps.locate.outputs.path }}
        key: ${{ steps.locate.outputs.key }}

    - name: Install mast-ci
      id: prepare
      shell: bash
      run: exec bash "$GITHUB_ACTION_PATH/action/start.sh" prepare
      env:
        MAST_INPUT_COMMAND: ${{ inputs.command }}
        MAST_INPUT_PATH: ${{ inputs.path }}
        MAST_INPUT_NAME: ${{ inputs.name }}
        MAST_INPUT_POLICY: ${{ inputs.policy }}
        MAST_INPUT_BASELINE: ${{ inputs.baseline }}
        MAST_INPUT_AGAINST: ${{ inputs.against }}
        MAST_INPUT_MODEL: ${{ inputs.model }}
        MAST_INPUT_BASE_URL: ${{ inputs.base-url }}
        MAST_INPUT_RUNNER: ${{ inputs.runner }}
        MAST_INPUT_IMAGE: ${{ inputs.image }}
        MAST_INPUT_ARGS: ${{ inputs.args }}
        MAST_INPUT_COMMENT: ${{ inputs.comment }}

    # Before any of the project's commands runs, so that none can change what later jobs restore.
    - name: Cache the installation
      if: steps.locate.outputs.key != '' && steps.prepare.outputs.installed == 'true'
      continue-on-error: true
      uses: actions/cache/save@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ steps.locate.outputs.path }}
        key: ${{ steps.locate.outputs.key }}

    - name: Restore the judge's cache
      if: steps.prepare.outputs.cache != ''
      uses: actions/cache/restore@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ steps.prepare.outputs.cache }}
        key: ${{ steps.prepare.outputs.cache-key }}-${{ github.run_id }}-${{ github.run_attempt }}
        restore-keys: ${{ steps.prepare.outputs.cache-key }}-

    - name: Download the results to merge or publish
      if: steps.prepare.outputs.download-pattern != ''
      uses: actions/download-artifact@9000827ccba6bdab643e8b6fd33ac0654aef8333 # v8.0.2
      with:
        pattern: ${{ steps.prepare.outputs.download-pattern }}
        path: ${{ steps.prepare.outputs.downloads }}
        # Without a token it reads this run's artifacts, whatever run-id says.
        github-token: ${{ steps.prepare.outputs.command == 'publish' && inputs.token || '' }}
        run-id: ${{ github.event.workflow_run.id || github.run_id }}

    - name: Fetch the baseline
      if: steps.prepare.outputs.fetches == 'true'
      shell: bash
      run: exec bash "$GITHUB_ACTION_PATH/action/start.sh" fetch
      env:
        MAST_INPUT_PLAN: ${{ steps.prepare.outputs.plan }}
        MAST_INPUT_TOKEN: ${{ inputs.token }}

    - name: Set up the project
      if: inputs.setup != ''
      shell: bash
      run: exec bash "$GITHUB_ACTION_PATH/action/start.sh" setup
      env:
        MAST_INPUT_PLAN: ${{ steps.prepare.outputs.plan }}
        MAST_INPUT_SETUP: ${{ inputs.setup }}
        MAST_INPUT_ENV: ${{ inputs.env }}

    - name: Run the gate
      id: gate
      if: steps.prepare.outputs.command != 'publish'
      shell: bash
      run: exec bash "$GITHUB_ACTION_PATH/action/start.sh" gate
      env:
        MAST_INPUT_PLAN: ${{ steps.prepare.outputs.plan }}
        MAST_INPUT_ENV: ${{ inputs.env }}
        MAST_INPUT_API_KEY: ${{ inputs.api-key }}

    # From here on each step needs always(), or it is skipped when the job times out.
    - name: Report the runs of a gate that was killed
      id: recover
      if: >-
        always() && steps.prepare.outputs.command == 'run' &&
        steps.gate.outcome != 'skipped' && steps.gate.outputs.completed != 'true'
      shell: bash
      run: exec bash "$GITHUB_ACTION_PATH/action/start.sh" recover
      env:
        MAST_INPUT_PLAN: ${{ steps.prepare.outputs.plan }}
        MAST_INPUT_ENV: ${{ inputs.env }}
        MAST_INPUT_API_KEY: ${{ inputs.api-key }}

    - name: Save the judge's cache
      if: always() && (steps.gate.outputs.cache-filled == 'true' || steps.recover.outputs.cache-filled == 'true')
      uses: actions/cache/save@55cc8345863c7cc4c66a329aec7e433d2d1c52a9 # v6.1.0
      with:
        path: ${{ steps.prepare.outputs.cache }}
        key: ${{ steps.prepare.outputs.cache-key }}-${{ github.run_id }}-${{ github.run_attempt }}

    - name: Upload the results
      id: upload
      if: >-
        always() && steps.prepare.outputs.uploads == 'true' &&
        (steps.gate.outputs.artifact || steps.recover.outputs.artifact)
      # A full storage quota does not change the verdict.
      continue-on-error: true
      uses: actions/upload-artifact@cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2
      with:
        name: ${{ steps.gate.outputs.artifact || steps.recover.outputs.artifact }}
        path: ${{ steps.gate.outputs.results || steps.recover.outputs.results }}
        include-hidden-files: true
        overwrite: true

    # The workflow that comments for forks could not otherwise distinguish these results from an earlier attempt's.
    - name: Upload the results under this attempt's name too
      if: always() && (steps.gate.outputs.copy || steps.recover.outputs.copy)
      continue-on-error: true
      uses: actions/upload-artifact@cf430e030ddbb5b0abf93d22962f4752f3646cd9 # v7.0.2
      with:
        name: ${{ steps.gate.outputs.copy || steps.recover.outputs.copy }}
        path: ${{ steps.gate.outputs.results || steps.recover.outputs.results }}
        include-hidden-files: true
        overwrite: true

    - name: Publish the comment
      if: >-
        always() && steps.prepare.outputs.comments == 'true' &&
        (steps.gate.outputs.results || steps.recover.outputs.results || (steps.prepare.outputs.command == 'publish' && success()))
      shell: bash
      run: exec bash "$GITHUB_ACTION_PATH/action/start.sh" publish
      env:
        MAST_INPUT_PLAN: ${{ steps.prepare.outputs.plan }}
        MAST_INPUT_TOKEN: ${{ inputs.token }}
        MAST_INPUT_REPORT_URL: ${{ steps.upload.outputs.artifact-url }}

    - name: Fail on the verdict
      if: steps.prepare.outputs.command != 'publish' && steps.gate.outputs.exit-code != '0'
      shell: bash
      run: |
        echo "mast-ci blocks this change. The verdict is: $VERDICT."
        exit "$EXIT_CODE"
      env:
        VERDICT: ${{ steps.gate.outputs.verdict }}
        EXIT_CODE: ${{ steps.gate.outputs.exit-code }}
