"""The checks that `softmax-impls check`, `compare --candidate` and `assert_conforms` run.

`catalog` lists them, and `runner` runs them. Only `calling`, `execution` and `streams` touch the
function under test, so that they can run in a child process while the parent compares results.
"""
