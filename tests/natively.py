"""Runs bound calls as machine code does, by their addresses and words."""

import ctypes


def run_natively(*calls):
    for call in calls:
        kinds = [ctypes.c_double if type(word) is float else ctypes.c_int64 for word in call.words]
        function = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, *kinds)
        status, exception = ctypes.c_int64(), ctypes.c_void_p()
        raised = function(call.address)(ctypes.byref(status), ctypes.byref(exception), *call.words)
        if raised or status.value:
            call.fail()
