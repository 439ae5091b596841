"""`make gpu-check`: is the torch backend right on this card, and how fast is it?"""
