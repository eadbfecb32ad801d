"""One interface over FMA, cooperative matrices and XMX, and the ways in which operands reach it."""
