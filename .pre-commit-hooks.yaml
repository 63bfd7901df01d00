# "script" runs the file straight from pre-commit's clone. "python" would pip-install this
# repository, which compiles the extension and pulls in torch.
- id: torch-boundary
  name: torch boundary
  description: Check that C, C++ and CUDA sources reach torch only through a facade header.
  entry: qa/L0_pytorch_lint/check_torch_boundary.py
  language: script
  # The whole tree on every commit: deleting a file can make an allowlist entry stale.
  pass_filenames: false
  always_run: true
