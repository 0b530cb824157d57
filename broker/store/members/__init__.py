"""Makes one broker of several machines. docs/design/members.rst has the design."""
