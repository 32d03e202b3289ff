import pytest

from tests.support.refund_suite import RefundSuite


@pytest.fixture
def project(tmp_path):
    return RefundSuite(tmp_path)
