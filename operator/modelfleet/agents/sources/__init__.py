"""The places that models are downloaded from, behind one interface."""
