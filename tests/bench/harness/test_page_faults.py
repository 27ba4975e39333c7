import mmap
import platform

import pytest

import impls
from impls.bench.harness import page_faults
from impls.bench.harness.benchmark import Benchmark
from impls.bench.harness.implementation import Implementation
from impls.testing import make_op_input
from tests.support import make_random_logits, run_python


def make_page_toucher(page_count):
    def bind_case(case):
        result = impls.backend("numpy").softmax(case.x)

        def write_pages():
            for _ in range(page_count):
                with mmap.mmap(-1, mmap.PAGESIZE) as page:
                    page[0] = 1
            return result

        return write_pages

    return Implementation(str(page_count), "backend", bind_case)


def test_page_faults_are_counted_per_call_and_implementation():
    case = make_op_input("softmax", make_random_logits((2, 3)))
    implementations = [make_page_toucher(0), make_page_toucher(200)]
    entries = Benchmark(case, implementations, round_count=3).run().entries
    assert [entry.page_faults for entry in entries] == pytest.approx([0, 200], abs=10)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_option_removes_the_page_faults_of_a_large_allocation():
    source = """
        from impls.bench.harness.page_faults import count_page_faults
        from impls.cli import main

        def count_allocation_faults():
            bytearray(2**27)
            initial_count = count_page_faults()
            bytearray(2**27)
            return count_page_faults() - initial_count

        before = count_allocation_faults()
        main(["compare", "--shape=2x3", "--backend=numpy", "--no-page-faults"])
        print(before, count_allocation_faults())
    """
    before, after = map(int, run_python(source).splitlines()[-1].split())
    assert before >= 63 and after < 10  # with 2 MB pages, it is one fault for each


def test_another_allocator_gives_a_clear_error(monkeypatch):
    monkeypatch.setattr(platform, "libc_ver", lambda: ("", ""))
    with pytest.raises(ValueError, match="glibc"):
        page_faults.retain_freed_memory()
