"""A run: its state, its step boundary and its history. It knows nothing of gRPC.

Code outside the engine and `launch` imports only `wlab.engine.api`. The sub-packages import each other in one
direction: control, history, distributed, inspection, edits, training, data.
"""
