"""The manual as a site: `nox -s docs`."""

project = "shardpipes"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_argparse_cli"]
default_role = "code"  # docstrings quote names as Markdown does
myst_heading_anchors = 4
toc_object_entries_show_parents = "hide"

autodoc_default_options = {"members": True}
autodoc_mock_imports = ["accelerate", "lightning", "transformers"]
autodoc_preserve_defaults = True
autodoc_typehints = "none"  # many name private aliases

html_theme = "furo"
html_title = "shardpipes"
html_show_copyright = html_copy_source = False
