"""The outputs that a fit trains: one or several, against targets, in pairs or as a loss."""
