"""Small models of other libraries, with inputs, for `qa/check_models.py` and the tests."""
