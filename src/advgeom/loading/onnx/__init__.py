"""Models from ONNX files. ONNX Runtime gives their answers, and a conversion to torch everything else.

`files` is the entry. It reads the `graph`, opens it in the `runtime`, and asks `conversion` for steps, which
are `operations` that have been checked one by one. The result is one of the `models`. These modules import
the packages of the extra `onnx`, so nothing imports them before a file is to be read.
"""
