# Replays the migration on last night's dump. Copy it to .github/workflows/, with job.toml in the repository's root.
# It needs a variable ROWFERRY_IMAGE, built from the Dockerfile in this directory, and a secret DUMP_URL.
name: Nightly replay

on:
  schedule:
    - cron: "30 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  replay:
    runs-on: ubuntu-latest
    services:
      mysql:
        image: mysql:8.4
        env:
          MYSQL_ALLOW_EMPTY_PASSWORD: "yes"
        ports:
          - 127.0.0.1:3306:3306
        options: --health-cmd "mysqladmin ping --protocol tcp" --health-interval 5s --health-retries 30
    defaults:
      run:
        shell: bash
    env:
      SOURCE_URL: mysql://root@127.0.0.1/v1
      TARGET_URL: mysql://root@127.0.0.1/v2
      IMAGE: ${{ vars.ROWFERRY_IMAGE }}
    steps:
      - uses: actions/checkout@v7
      - name: Restore the dump
        env:
          DUMP_URL: ${{ secrets.DUMP_URL }}
        run: |
          mysql --host 127.0.0.1 --user root --execute "CREATE DATABASE v1; CREATE DATABASE v2; SET GLOBAL local_infile = 1"
          curl --fail --silent --show-error --location "$DUMP_URL" | gunzip | mysql --host 127.0.0.1 --user root v1
      - name: Migrate and verify
        run: |
          rowferry() {
            docker run --rm --network host --env SOURCE_URL --env TARGET_URL --volume "$PWD:/job" "$IMAGE" "$@"
          }
          rowferry reset job.toml --target --yes
          rowferry run job.toml
          rowferry verify job.toml --wait 0
