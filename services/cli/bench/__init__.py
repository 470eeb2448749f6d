"""`trunkline bench`: measures any server that speaks `/generate`."""
