"""The interface of a fit, the driver that runs it, and what several families' fitters share."""
