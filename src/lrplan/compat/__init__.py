"""Other systems' schedules under their own names, arguments and counters.

`lrplan.compat.torchreid` needs torch, so it is imported on its own.
"""

from lrplan.compat import caffe, caffe2, mxnet, paddle

__all__ = ["caffe", "caffe2", "mxnet", "paddle"]
