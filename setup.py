from setuptools import find_packages, setup

# kernels/ installs as luong_fused.kernels: the bare name belongs to a Hugging Face package. For the same reason it
# has no __init__.py, and a plain clone reaches it through the link luong_fused/kernels.
setup(
    packages=[*find_packages(include=["luong_fused*"]), "luong_fused.kernels"],
    package_dir={"luong_fused": "luong_fused", "luong_fused.kernels": "kernels"},
    package_data={"luong_fused": ["py.typed"]},
)
