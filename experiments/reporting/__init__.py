"""Output that the commands share.

Modules:
    plot_style: Matplotlib helpers.
    html: self-contained HTML pages, from the template `report.html.j2`.
    video: MP4 and GIF files.
    progress: progress bars.
"""
