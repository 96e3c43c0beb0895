"""Images and datasets: calibration, channels, cropping and regridding. They know no output format."""
