# Set two CI/CD variables. MAST_CI_IMAGE is your build of mast-ci's Dockerfile. GITLAB_TOKEN is an access token
# with the `api` scope: a project's, or on gitlab.com's free plan a personal one.
# Clear "Protect variable" on both and on your agent's keys, or they are empty in merge requests.
mast-ci:
  image: $MAST_CI_IMAGE
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
    - if: $CI_COMMIT_BRANCH == $CI_DEFAULT_BRANCH
  script:
    # - pip install -r requirements.txt
    - if [ -e baseline/results.json ]; then set -- --baseline baseline; fi
    # With `control` in mast.yml, the target branch's agent runs beside this one. A shallow clone may lack it.
    - base=${CI_MERGE_REQUEST_TARGET_BRANCH_SHA:-$CI_MERGE_REQUEST_DIFF_BASE_SHA}
    - if [ -n "$base" ]; then git cat-file -e "$base" || git fetch --depth=1 origin "$base" || true; fi
    # A job that GitLab kills posts nothing, so the gate stops first and reports what it has.
    - mast-ci run --against auto --time-limit $((${CI_JOB_TIMEOUT:-3600} * 4 / 5)) "$@"
  after_script:
    # It runs whatever the verdict, and cannot change it.
    - if [ -e mast-results/results.json ]; then mast-ci publish mast-results --report-url "$CI_JOB_URL/artifacts/browse/mast-results/"; fi
  cache:
    key: mast-ci
    paths: [.mast-cache]
    when: always
  artifacts:
    when: always
    paths: [mast-results]
    reports:
      junit: mast-results/junit.xml
