from vmplan.drivers.opennebula.controller.inventory import oned_ids


def test_every_id_that_oned_can_give_is_polled_and_no_other_name_is():
    names = ["0", "42", str(2**31 - 1), str(2**31), "007", "-1", "web", "\N{SUPERSCRIPT TWO}"]
    assert oned_ids(names) == {0, 42, 2**31 - 1}
