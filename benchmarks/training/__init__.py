"""Does it help to judge a training run, or to learn one task after another?"""
