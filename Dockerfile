# In a clone: docker build --build-arg IMAGE=nvcr.io/nvidia/pytorch:25.10-py3 .
ARG IMAGE=nvcr.io/nvidia/pytorch:25.10-py3
FROM ${IMAGE}

# The image pins its own Transformer Engine, and may pin an old cuDNN frontend. Its other pins stay.
RUN [ -z "$PIP_CONSTRAINT" ] || sed -i -E '/^ *(transformer.engine|nvidia.cudnn)/Id' $PIP_CONSTRAINT

COPY . /opt/transformer-engine-dcp
RUN pip install --no-build-isolation --no-cache-dir /opt/transformer-engine-dcp
RUN te-checkpoint doctor
