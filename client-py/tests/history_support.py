"""Tables that no other test shares, and the plain twin of a neighbourhood's mean."""

import os

import hopfeed
import numpy as np
import pytest
from hopfeed._tables import job as jobs


# Only a server's tables can be shared by a job, whichever backend this run tests.
@pytest.fixture(name="remote")
def remote_data(server):
    with server.connect(format="torch") as data:
        yield data


def private(data, width=4, name="h", **options):
    job = None if data._graph.connection.is_embedded else os.urandom(8).hex()
    return hopfeed.History(data, name, width, **{"job": job} | options)


def of_another_rank(*arguments, **options):
    """As a process opens it that has opened no table yet."""
    jobs._opened.clear()
    return private(*arguments, **options)


def random_rows(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def filled(data, width=4, **options):
    """A table of random rows, and those rows."""
    history = private(data, width, **options)
    rows = random_rows(history.shape)
    history.write(range(len(rows)), rows)
    return history, rows


def exact_means(edge_index, rows, nodes):
    means = np.zeros((len(nodes), *rows.shape[1:]))
    for place, node in enumerate(np.asarray(nodes)):
        if len(sources := edge_index[0, edge_index[1] == node]):
            means[place] = rows[sources].mean(axis=0, dtype=np.float64)
    return means


def close(ours, expected, tolerance=1e-5):
    assert tuple(ours.shape) == expected.shape
    np.testing.assert_allclose(np.asarray(ours), expected, atol=tolerance)


def is_gone(data, job, name="h"):
    request = {"graph": data._graph.name, "job": job, "name": name, "only_find": True}
    return "table" not in data._graph.connection.action("open_table", request)
