"""The meter, a small library that counts a tenant's GPU memory at the driver. native/ has its source.

`install.py` puts it in the way of a process and its children, `page.py` reads and sets its figures,
and `check.py` finds out whether it works with this driver.
"""
