"""Tiny torchvision detectors, for images of 64 by 64 pixels."""

import torch
from torch import nn


def images_and_targets():
    torch.manual_seed(1)
    box = torch.tensor([[6.0, 8, 38, 40]])
    target = {"boxes": box, "labels": torch.tensor([1]), "masks": torch.ones(1, 64, 64, dtype=torch.uint8)}
    return list(torch.rand(2, 3, 64, 64)), [target, target]


def build(kind, threshold=0.0):
    from torchvision.models import detection
    from torchvision.models.detection import anchor_utils, faster_rcnn, fcos, mask_rcnn
    from torchvision.ops import MultiScaleRoIAlign

    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 8, 3, 4, 1), nn.ReLU())
    backbone.out_channels = 8
    anchors = anchor_utils.AnchorGenerator(((28,),), ((1.0,),))
    size = {"min_size": 64, "max_size": 64}
    if kind == "retinanet":
        return detection.RetinaNet(backbone, 3, anchor_generator=anchors, score_thresh=threshold, **size)
    if kind == "fcos":
        head = fcos.FCOSHead(8, 1, 3, num_convs=0)
        for part in (head.classification_head, head.regression_head):
            part.conv = nn.Sequential(nn.Conv2d(8, 8, 3, 1, 1), nn.GroupNorm(2, 8), nn.ReLU())
        return detection.FCOS(backbone, 3, anchor_generator=anchors, head=head, score_thresh=threshold, **size)
    if kind == "ssd":
        backbone.out_channels = [8]
        boxes = anchor_utils.DefaultBoxGenerator([[2]], scales=[0.4, 0.8])
        return detection.ssd.SSD(backbone, boxes, (64, 64), 3, score_thresh=threshold)
    parts = size | {
        "rpn_anchor_generator": anchors,
        "box_roi_pool": MultiScaleRoIAlign(["0"], 3, 2),
        "box_head": faster_rcnn.TwoMLPHead(72, 16),
        "box_predictor": faster_rcnn.FastRCNNPredictor(16, 3),
        "box_score_thresh": threshold,
    }
    if kind == "faster_rcnn":
        return detection.FasterRCNN(backbone, **parts)
    return detection.MaskRCNN(
        backbone,
        mask_roi_pool=MultiScaleRoIAlign(["0"], 4, 2),
        mask_head=mask_rcnn.MaskRCNNHeads(8, (6,), 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(6, 6, 3),
        box_detections_per_img=5,
        **parts,
    )
