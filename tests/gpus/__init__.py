"""What the GPU backends' tests share. Each backend's test_any_gpu.py imports the tests here."""
