"""Scoring a model on a data set. Nothing here knows a runtime or a model's file format.

``yolo``, ``coco`` and ``class_lists`` read labels, and ``names`` pairs them with files.
``preprocess`` fits a picture to an input, and ``decode`` reads boxes from outputs. Each metric sums
up a whole set, and ``allowance`` judges the drop between two such sums.
"""
