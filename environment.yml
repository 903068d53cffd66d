# conda env create -f environment.yml && conda activate cpcore && make paper
# Versions float here; requirements.lock pins those of the .venv that make builds without conda.
name: cpcore
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.14 # h5py has no build for 3.15 yet.
  - anywidget
  - cloudpickle
  - h5netcdf
  - h5py
  - ipywidgets
  - jupyterlab
  - loky
  - make
  - matplotlib-base
  - nbval
  - numba
  - numpy
  - pandas
  - papermill
  - pillow
  - pip
  - pyproj
  - scipy
  - seaborn
  - sqlite>=3.45 # Older builds break `import sqlite3`, which Jupyter needs.
  - tqdm
  - uv
  - xarray
  - pip:
      - --editable .
