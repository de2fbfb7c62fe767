"""Both ends of `debugger.EventListener`, in which the trainer is the gRPC client."""
