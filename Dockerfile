FROM python:3.12-slim

RUN --mount=type=bind,target=/source pip install --no-cache-dir /source

# A new volume takes the owner of the folder that it is mounted on.
RUN useradd --uid 10001 --create-home fewbits \
    && install -d -o fewbits -g fewbits -m 700 /data /uploads /keys \
    && install -d -o fewbits -g fewbits -m 755 /secrets

USER 10001
WORKDIR /home/fewbits
ENV FEWBITS_DATA_DIR=/data
EXPOSE 8000
CMD ["fewbits", "serve", "--host", "0.0.0.0"]
