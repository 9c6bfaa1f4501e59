"""The objective of the built-in multilayer perceptron, and its kernels."""
