from concurrent.futures import ThreadPoolExecutor

from latentprep.core.scratch import DiskDict


def test_threads_each_get_the_values_that_they_asked_for():
    squares = DiskDict()
    squares.update((number, number**2) for number in range(100))

    def read(number):
        return {squares[number] for _ in range(300)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read, range(100))) == [{number**2} for number in range(100)]
