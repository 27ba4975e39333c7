"""Benchmarks, conformance checks and reports, shared by the command line and the asv suite.

Each subpackage imports only those before it: `harness`, `cases`, `implementations`, `programs`,
`conformance`, `suites`, `reports`, `asv`.

asv loads this package from the checkout, beside the installed `impls` of an older commit. So these
modules import one another and `impls.testing` relatively, and otherwise use only the public API.
The exceptions, `fastest` and `implementations.fma_peak`, are never imported under asv.
"""
