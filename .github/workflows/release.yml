name: Release

on:
  push:
    tags: ["recsys-*-v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    timeout-minutes: 10
    outputs:
      name: ${{ steps.package.outputs.name }}
      version: ${{ steps.package.outputs.version }}
      folder: ${{ steps.package.outputs.folder }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: "3.12"
          enable-cache: false
      - name: Check the tag against the package's version
        id: package
        run: uv run --no-project tools/release.py "$GITHUB_REF_NAME" >> "$GITHUB_OUTPUT"
      - run: uv build --package "$NAME"
        env:
          NAME: ${{ steps.package.outputs.name }}
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/recsys_*
          if-no-files-found: error

  test:
    needs: build
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      matrix:
        include:
          - { session: tests_full, selection: "${{ needs.build.outputs.folder }}" }
          - { session: floor_full, selection: "${{ needs.build.outputs.folder }}" }
          - { session: installs, selection: "-k${{ needs.build.outputs.name }}" }
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: astral-sh/setup-uv@v7
        with:
          python-version: "3.12"
          enable-cache: false
      - run: uvx nox -s ${{ matrix.session }} -- "$SELECTION"
        env:
          SELECTION: ${{ matrix.selection }}

  # The jobs below hold credentials, so they run none of the project's code.
  release:
    needs: [build, test]
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --title "$TITLE" --notes ""
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
          TITLE: ${{ needs.build.outputs.name }} ${{ needs.build.outputs.version }}

  publish:
    needs: release
    runs-on: ubuntu-latest
    timeout-minutes: 10
    environment: release
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: dist
          path: dist
      - uses: astral-sh/setup-uv@v7
        with:
          enable-cache: false
      - name: Publish to the owner's index
        env:
          PUBLISH_URL: ${{ vars.PUBLISH_URL }}
          PUBLISH_USERNAME: ${{ vars.PUBLISH_USERNAME || '__token__' }}
          PUBLISH_TOKEN: ${{ secrets.PUBLISH_TOKEN }}
        run: |
          # uv's default is the public index, where one of these names belongs to someone else.
          if [ -z "$PUBLISH_URL" ]; then
            echo "::error::Set the variable PUBLISH_URL to your index's upload address."
            exit 1
          fi
          if [ -n "$PUBLISH_TOKEN" ]; then
            export UV_PUBLISH_USERNAME="$PUBLISH_USERNAME" UV_PUBLISH_PASSWORD="$PUBLISH_TOKEN"
          fi
          uv publish --publish-url "$PUBLISH_URL" dist/*
