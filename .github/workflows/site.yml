name: site

# In the repository's settings, set Pages > Source to GitHub Actions.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read
  pages: write
  id-token: write

concurrency: pages

jobs:
  publish:
    runs-on: ubuntu-latest
    environment:
      name: github-pages
      url: ${{ steps.deploy.outputs.page_url }}
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with:
          python-version: "3.15"
      # The site extra's packages. The site is built from saved outputs, so it needs no torch.
      - run: pip install "myst-nb>=1.3,<2" "sphinx-book-theme>=1.1,<2" sphinxcontrib-mermaid
      - run: python tools/build_site.py
      - uses: actions/upload-pages-artifact@v5
        with:
          path: build/site
      - id: deploy
        uses: actions/deploy-pages@v5
