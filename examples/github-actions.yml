# .github/workflows/gpu.yml, for self-hosted runners on a host that runs leased.
name: gpu
on:
  pull_request:
    types: [opened, synchronize, reopened, labeled]
  schedule:
    - cron: "0 2 * * *"

env:
  LEASED_MODE: require

jobs:
  single-gpu:
    if: github.event_name == 'pull_request'
    runs-on: [self-hosted, gpu]
    steps:
      - uses: actions/checkout@v4
      - run: pytest -p leased.client -n 4 -m "not multi_gpu"

  multi-gpu:
    if: contains(github.event.pull_request.labels.*.name, 'multi-gpu')
    runs-on: [self-hosted, gpu]
    steps:
      - uses: actions/checkout@v4
      - run: pytest -p leased.client -n 2 -m multi_gpu

  nightly:
    if: github.event_name == 'schedule'
    runs-on: [self-hosted, gpu]
    steps:
      - uses: actions/checkout@v4
      - run: pytest -p leased.client -n 4 --leased-priority low --leased-timeout 4h
      - name: Report on this repository's last day
        if: always()
        run: |
          { echo '~~~~'; COLUMNS=160 leasectl report --project . --since 1d; echo '~~~~'; } >> "$GITHUB_STEP_SUMMARY"
          leasectl report --project . --since 1d --html gpu-report.html
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-report
          path: gpu-report.html
