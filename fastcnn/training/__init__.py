"""From texts and labels to a trained model.

`fit` is the whole job. It takes a `recipe` and `splits` the rows, has the model's family
(`textcnn` or `characters`) make a `learner`, and gives that to the `trainer`, which runs the steps.
"""
