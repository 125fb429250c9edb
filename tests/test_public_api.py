"""A program written against the last release keeps working.

Additions to the API pass. At a release, `python -m fixtures.public_api` stores them too.
"""

from fixtures.public_api import current_lines, stored_lines


def test_all_that_the_last_release_promised_still_holds(tmp_path):
    broken = sorted(stored_lines() - current_lines(tmp_path))
    assert not broken, "No longer true:\n" + "\n".join(broken)
