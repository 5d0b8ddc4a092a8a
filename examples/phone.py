"""The device's side of `on_a_phone.py`. It needs LiteRT and NumPy, and not TensorFlow."""

# [start:run]
import numpy as np
from ai_edge_litert.interpreter import Interpreter

classify = Interpreter("model.tflite").get_signature_runner()
new = np.load("new.npz")
answers = classify(image=new["x"])

sets = answers["set"]
right = sets[np.arange(len(sets)), new["y"]].mean()
print("LiteRT returns", sorted(answers))
print(f"{sets.sum(1).mean():.2f} classes in a set, right in {right:.1%}")
# [end:run]
